"""Serving a stand-in over HTTP, and the one for a provider's embedder."""

import zlib
from contextlib import asynccontextmanager

import numpy as np
from aiohttp import web


@asynccontextmanager
async def serve_http(handler):
    app = web.Application(client_max_size=2**25)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class EmbeddingProvider:
    """OpenAI's embeddings endpoint. The model `size-N` hashes words into N numbers, and any other into `size`."""

    def __init__(self, size=None, tokens=1):
        self.size = size
        self.tokens = tokens
        self.received_texts = []
        self.status = 200

    async def handle_request(self, request):
        if self.status != 200:
            return web.json_response({"error": {"message": "Incorrect API key"}}, status=self.status)
        body = await request.json()
        self.received_texts += body["input"]
        data = []
        for index, text in enumerate(body["input"]):
            vector = np.zeros(self.size or int(body["model"].removeprefix("size-")))
            for token in text.lower().split():
                vector[zlib.crc32(token.encode()) % len(vector)] += 1
            data.append({"object": "embedding", "index": index, "embedding": vector.tolist()})
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return web.json_response({"object": "list", "model": body["model"], "data": data, "usage": usage})
