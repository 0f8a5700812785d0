"""OpenAI's completions and chat routes, on Starlette and Uvicorn.

`app.py` has the routes. `access.py` checks who is asking, `bodies.py` parses the request, `worker.py` runs it on the
engine's thread, and `replies.py` writes the answer.
"""
