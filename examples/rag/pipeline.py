"""Answers a question from a file of documents: embed, retrieve, rerank, generate."""

import argparse
import sys
from pathlib import Path

import fabric
from examples.stack import private_fabric
from fabric.pipeline import Model, Service

POOLS = {"embedder": "/v1/embeddings", "retriever": "/v1/retrieval", "reranker": "/v1/reranking"}


def prompt(found):
    passages = "\n".join(found["documents"])
    return {"prompt": f"Context: {passages}\n\nQuestion: {found['query']}\nAnswer:"}


pipeline = (
    fabric.Pipeline("rag")
    .add("question", lambda inputs: {"text": inputs["text"]})
    .add(
        "embed",
        Service("/v1/embeddings", model="embedder"),
        before=lambda question: {"input": question["text"]},
        after=lambda reply: {"embedding": reply["data"][0]["embedding"]},
    )
    .add("retrieve", Service("/v1/retrieval", model="retriever", k=4))
    .add("rerank", Service("/v1/reranking", model="reranker", top_n=1))
    .add("answer", Model("chat"), before=prompt)
    .flow_to("question", "embed")
    .flow_to("question", "retrieve")
    .flow_to("embed", "retrieve")
    .flow_to("retrieve", "rerank")
    .flow_to("rerank", "answer")
)


def main():
    parser = argparse.ArgumentParser("examples/run rag", description=__doc__)
    parser.add_argument("question", nargs="?", default="When does the bus leave?")
    parser.add_argument(
        "--documents",
        default=str(Path(__file__).with_name("handbook.txt")),
        help="a UTF-8 text file, with a blank line between passages",
    )
    args = parser.parse_args()
    try:
        Path(args.documents).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {args.documents} as UTF-8 text: {error}")

    with private_fabric(["examples.rag.services", args.documents], POOLS) as client:
        print(f"Question: {args.question}", file=sys.stderr)
        for part in pipeline.stream({"text": args.question}, client=client, max_tokens=100, temperature=0):
            if part.step == "rerank":
                print("Found:", *part.data["documents"], file=sys.stderr)
            print(part.text, end="", flush=True)
        print()


if __name__ == "__main__":
    main()
