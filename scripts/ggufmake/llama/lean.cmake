# Included into llama.cpp's own project. It spends the optimiser only on code that a profile can see.
# Where a tree does not fit it, the part is built again without it.

function(ggufmake_tune)
  # All arithmetic is in ggml, which keeps its flags. The rest builds graphs and parses arguments.
  set(headers <algorithm> <array> <filesystem> <fstream> <functional> <map> <memory> <optional> <regex> <set>
              <sstream> <string> <thread> <unordered_map> <unordered_set> <vector>)
  foreach(target llama llama-common cpp-httplib test-chat-template llama-bench-impl
                 mtmd server-context llama-server-impl llama-cli-impl)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -O0)
    endif()
  endforeach()
  target_precompile_headers(llama PRIVATE ${headers} ${CMAKE_SOURCE_DIR}/src/models/models.h)
  target_precompile_headers(llama-common PRIVATE ${headers})
  target_precompile_headers(mtmd PRIVATE ${headers})

  # These loop over every token of the vocabulary or of the context.
  set(hot llama-vocab.cpp unicode.cpp llama-sampler.cpp llama-kv-cache.cpp)
  list(TRANSFORM hot PREPEND ${CMAKE_SOURCE_DIR}/src/)
  set_source_files_properties(${hot} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
  set_source_files_properties(${CMAKE_SOURCE_DIR}/common/sampling.cpp TARGET_DIRECTORY llama-common
    PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
  # And these over every pixel or sample.
  set_source_files_properties(${CMAKE_SOURCE_DIR}/tools/mtmd/mtmd-image.cpp ${CMAKE_SOURCE_DIR}/tools/mtmd/mtmd-audio.cpp
    TARGET_DIRECTORY mtmd PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)

  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    ggufmake_trim_common()
  endif()
endfunction()

# The quantizer, the splitter and the template renderer call a fifth of the common library, so they do not wait for the rest.
function(ggufmake_trim_common)
  set(patterns jinja/*.cpp common.cpp imatrix-loader.cpp json.cpp log.cpp unicode.cpp)
  list(TRANSFORM patterns PREPEND ${CMAKE_SOURCE_DIR}/common/)
  file(GLOB sources ${patterns})
  add_library(common-core STATIC ${sources})
  set_target_properties(common-core PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_features(common-core PUBLIC cxx_std_17)
  target_compile_options(common-core PRIVATE -O0 -fplt -ffunction-sections -fdata-sections)
  target_include_directories(common-core PUBLIC $<TARGET_PROPERTY:llama-common,INCLUDE_DIRECTORIES>)
  target_link_libraries(common-core PUBLIC llama llama-common-base)
  target_link_options(common-core INTERFACE LINKER:--gc-sections)
  set_target_properties(llama-quantize-impl llama-gguf-split PROPERTIES LINK_LIBRARIES common-core INTERFACE_LINK_LIBRARIES "")

  # The renderer's self-tests name the chat parsers, which its --no-common mode never reaches. In a shared library
  # they can stay undefined, so the program is just a shell around one. That needs lazy binding, which -fno-plt in the
  # user's flags would turn off.
  add_library(template-renderer SHARED ${CMAKE_SOURCE_DIR}/tests/test-chat-template.cpp)
  target_compile_options(template-renderer PRIVATE -O0 -fplt)
  target_link_libraries(template-renderer PRIVATE common-core)
  target_link_options(template-renderer PRIVATE LINKER:-z,lazy)
  set_target_properties(test-chat-template PROPERTIES
    SOURCES ${CMAKE_BINARY_DIR}/common/build-info.cpp LINK_LIBRARIES template-renderer)
  target_include_directories(test-chat-template PRIVATE ${CMAKE_SOURCE_DIR}/common)
  target_link_options(test-chat-template PRIVATE LINKER:--allow-shlib-undefined)
endfunction()

cmake_language(DEFER CALL ggufmake_tune)
