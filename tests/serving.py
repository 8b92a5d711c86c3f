"""`ggufmake serve`, with an OpenAI client for it."""

import re
import time
from contextlib import contextmanager, suppress

import openai
import psutil


@contextmanager
def serving(work, *arguments):
    process, output = work.start("serve", "--port", "0", *arguments), ""
    try:
        while not (found := re.search(r"Serving .* at (\S+)", output)):
            line = process.stdout.readline()
            assert line, output
            output += line
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=found[1], api_key="unused", max_retries=0, http_client=direct)
        while True:
            assert process.poll() is None, process.stdout.read()
            with suppress(openai.APIConnectionError, openai.InternalServerError):
                client.get(f"{found[1].removesuffix('/v1')}/health", cast_to=object)
                break
            time.sleep(0.1)
        yield client, psutil.Process(process.pid)
    finally:
        process.kill()
        process.communicate()
