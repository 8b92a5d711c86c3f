# What ggufmake builds. docs/configuration.md describes every setting.

# Your own `models` replaces these two. `source` alone is a complete entry.
models:
  SmolLM2-135M-Instruct:
    # A Hugging Face id, or a folder.
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    # The smoke test. `chat` goes through the model's chat template; `text` is used as it is.
    prompts:
      - chat: What is the capital of France?
        expect: Paris
    # Tuned files: the most faithful that fit a size. Ask for one as you would for a type.
    recipes:
      best: {size: 100MB}

  calm2-7b-chat:
    source: cyberagent/calm2-7b-chat
    # A commit, tag or branch. A branch is resolved once; `ggufmake refresh` moves it on.
    revision: f666a1e43500643cb3ff8c988a6ea5b56afe934a
    # It needs about 33 GB of disk, so it is built only when a target names it.
    by_default: false
    # The repository has no template, and llama.cpp would fall back to ChatML.
    chat_template: >-
      {% for message in messages %}{% if message['role'] == 'assistant'
      %}{{ 'ASSISTANT: ' + message['content'] + eos_token + '\n' }}{% elif message['role'] == 'user'
      %}{{ 'USER: ' + message['content'] + '\n' }}{% else %}{{ message['content'] + '\n' }}{% endif
      %}{% endfor %}{% if add_generation_prompt %}{{ 'ASSISTANT: ' }}{% endif %}
    prompts:
      - text: "USER: AIによって私達の暮らしはどのように変わりますか？\nASSISTANT: "
        max_tokens: 500
        temperature: 0.8

# The types that a bare run builds. A target can name any other that llama-quantize knows.
# A set stands for several: usual, static, full or large_heads.
quants: [q5_k_m]

# For models/reports/MODEL/index.html. Twice the effort takes twice as long, for smaller error bars.
evaluation:
  effort: 1

# false leaves all encoding to llama-quantize. The bytes are the same either way.
fast_encoders: true

# true deletes the download and the unquantized file once they have served.
small_disk: false

llama_cpp:
  # Another llama.cpp than the pinned one: a source folder, or {git: URL, revision: REF}.
  # source: ~/llama.cpp
  # Needs libopenblas-dev and pkg-config.
  openblas: false
  # For example [-DGGML_CUDA=ON]. Metal is already on for Apple silicon.
  cmake_options: []
  # Quantize with your own build's llama-quantize.
  # path: ~/llama.cpp/build/bin
