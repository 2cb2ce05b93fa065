"""Answers with the code that a folder carries, as a user without this package does. `doors.remote_code` runs it.

Each line of input is a JSON list: the folder, its requests, and the most tokens. Each line of output is the answer.
"""

import contextlib
import json
import sys
import traceback


def answer(folder, requests, tokens):
    import transformers

    pipeline = transformers.pipeline(model=folder, trust_remote_code=True, dtype="float32", device="cpu")
    return pipeline(requests, max_new_tokens=tokens, return_message=True)


if __name__ == "__main__":
    sys.modules["ultravox"] = None
    for line in sys.stdin:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                result = {"messages": answer(*json.loads(line))}
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(result), flush=True)
