"""Runs llama.cpp on a file that may make it abort. A forked child does the work, so that we can say what happened.

The parent must never have computed on several threads: OpenMP would wait in the child for threads that it lacks.
"""

import faulthandler
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable

from ggufmake.errors import UserError

ASSERTION = re.compile(r"(?:\.c(?:pp)?:\d+: |what\(\): +)(.+)")


def prepare() -> None:
    """Before llama.cpp is first used. A child could not use a GPU that its parent has opened."""
    os.environ.update(GGML_NO_BACKTRACE="1", GGML_METAL_DEVICES="0", CUDA_VISIBLE_DEVICES="")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def call[Result](function: Callable[[], Result]) -> Result:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryFile() as log:

        def child() -> None:
            os.dup2(log.fileno(), 2)
            faulthandler.disable()
            try:
                sender.send((function(), None))
            except UserError as error:
                sender.send((None, str(error)))
            except Exception as error:
                sender.send(
                    (None, f"{type(error).__name__}: {error}\nCheck that the file and the source belong together.")
                )

        sys.stdout.flush()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        sender.close()
        try:
            result, message = receiver.recv()
        except EOFError:
            process.join()
            log.seek(0)
            said = ASSERTION.findall(log.read().decode(errors="replace"))
            cause = said[-1][:300] if said else f"signal {-(process.exitcode or 0)}"
            raise UserError(f"llama.cpp crashes on it: {cause}.", "Use another file, or another llama.cpp.") from None
        finally:
            process.kill()
            process.join()
    if message:
        raise UserError(*message.rsplit("\n", 1))
    return result
