"""A small retrieval application in LangChain, with published models on one port: embed, rerank, answer."""

import pytest

from benchmarks.serving import NAME, serve

pytestmark = pytest.mark.slow

MODELS = ["embedder=sentence-transformers/all-MiniLM-L6-v2", "reranker=cross-encoder/ms-marco-MiniLM-L6-v2"]
# Invented, so that only retrieval can supply an answer.
NOTES = [
    "The lighthouse on Skerry Point is painted green.",
    "The lighthouse on Skerry Point was built in 1874.",
    "The keeper of the lighthouse on Skerry Point has a cat that is called Biscuit.",
    "The bakery in Tarn Street sells rye bread on Fridays.",
    "The ferry to the islands leaves from the north pier.",
    "The school orchestra has eleven violins.",
]
QUESTIONS = [
    ("In which year was the Skerry Point lighthouse built?", NOTES[1], "1874"),
    ("What is the name of the keeper's cat?", NOTES[2], "Biscuit"),
]


def test_langchain_answers_from_its_notes():
    langchain_openai = pytest.importorskip("langchain_openai")
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.runnables import RunnablePassthrough
    from langchain_core.vectorstores import InMemoryVectorStore

    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", "--max-model-len=512", "--also", *MODELS) as server:
        paley = {"base_url": f"{server.url}/v1", "api_key": "none", "http_client": server.http}
        embeddings = langchain_openai.OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **paley)
        retriever = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(search_kwargs={"k": 3})
        chat = langchain_openai.ChatOpenAI(model=NAME, temperature=0, max_tokens=32, **paley)
        prompt = ChatPromptTemplate.from_template("{note}\n\nAnswer from the text above. {question}")

        def find(state):
            return [document.page_content for document in retriever.invoke(state["question"])]

        def rerank(state):
            # Reversed, so that the embedder's order cannot pass for the reranker's.
            body = {"model": "reranker", "query": state["question"], "documents": state["found"][::-1], "top_n": 1}
            (best,) = server.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
            return best["document"]["text"]

        chain = RunnablePassthrough.assign(found=find).assign(note=rerank)
        chain = chain.assign(answer=prompt | chat | StrOutputParser())
        results = chain.batch([{"question": question} for question, _, _ in QUESTIONS])
    for result, (_, note, fact) in zip(results, QUESTIONS, strict=True):
        assert result["note"] == note
        assert fact in result["answer"]
