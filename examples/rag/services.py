"""An embedder, a retriever and a reranker that speak OPEA's wire shapes. Arguments: DOCUMENTS PORT."""

import re
import sys
from pathlib import Path

import numpy as np

from examples.rag.minilm import Bert
from examples.serving import serve


class Library:
    def __init__(self, text):
        self._embedder = Bert("sentence-transformers/all-MiniLM-L6-v2")
        self._reranker = Bert("cross-encoder/ms-marco-MiniLM-L6-v2")
        self._passages = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]
        if not self._passages:
            sys.exit("The documents have no text.")
        self._vectors = np.stack([self._embedder.embed(passage) for passage in self._passages])

    def embed(self, body):
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        vectors = [self._embedder.embed(text).tolist() for text in texts]
        data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
        return {"object": "list", "model": "all-MiniLM-L6-v2", "data": data}

    def retrieve(self, body):
        nearest = np.argsort(-self._vectors @ body["embedding"])[: body.get("k", 4)]
        documents = [{"text": self._passages[index]} for index in nearest]
        return {"initial_query": body["text"], "retrieved_docs": documents}

    def rerank(self, body):
        query, texts = body["initial_query"], [document["text"] for document in body["retrieved_docs"]]
        texts.sort(key=lambda text: self._reranker.score(query, text), reverse=True)
        return {"query": query, "documents": texts[: body.get("top_n", 1)]}


if __name__ == "__main__":
    library = Library(Path(sys.argv[1]).read_text("utf-8-sig"))
    routes = {
        "/v1/embeddings": library.embed,
        "/v1/retrieval": library.retrieve,
        "/v1/reranking": library.rerank,
    }
    serve(int(sys.argv[2]), routes)
