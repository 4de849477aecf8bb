"""OpenVINO GenAI or ONNX Runtime GenAI, run by the Python of their own environment, which need not have Paley.

python benchmarks/peers.py openvino|onnx MODEL THREADS

Each line of input is a JSON list: a method's name and its arguments. It is answered by a line of JSON. Neither has a
server or makes text here, which favours both.
"""

import json
import sys
import time

import numpy as np


class OpenVino:
    def __init__(self, model: str, threads: int) -> None:
        import openvino
        import openvino_genai

        self.runtime, self.genai, self.model = openvino, openvino_genai, model
        # Activations in int8 by groups of 128 read prompts faster than its default of 32.
        self.properties = {"INFERENCE_NUM_THREADS": threads, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 1  # GB
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", self.properties)

    def generate(self, prompts: list[list[int]], output: int, sampling: dict) -> list[int]:
        """How many tokens each prompt got."""
        config = self.genai.GenerationConfig(max_new_tokens=output, do_sample=True, **sampling)
        inputs = [self.runtime.Tensor(np.array([prompt])) for prompt in prompts]
        return [len(result.m_generation_ids[0]) for result in self.pipeline.generate(inputs, [config] * len(inputs))]

    def logits(self, windows: np.ndarray, first: int) -> np.ndarray:
        """The pipeline gives no logits, so these are from the runtime under it, with the same properties."""
        compiled = self.runtime.Core().compile_model(f"{self.model}/openvino_model.xml", "CPU", self.properties)
        found = []
        for tokens in windows[:, None]:
            inputs = {
                "input_ids": tokens,
                "attention_mask": np.ones_like(tokens),
                "position_ids": np.arange(tokens.size)[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            found.append(compiled.create_infer_request().infer(inputs)["logits"][0, first:])
        return np.stack(found)


class Onnx:
    """Its paged attention is for CUDA alone, so streams run as one fixed batch, which suits prompts of one length."""

    def __init__(self, model: str, threads: int) -> None:
        import onnxruntime_genai

        self.genai = onnxruntime_genai
        config = onnxruntime_genai.Config(model)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = onnxruntime_genai.Model(config)

    def _start(self, prompts: np.ndarray, length: int, **search: object):
        params = self.genai.GeneratorParams(self.model)
        params.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, **search)
        generator = self.genai.Generator(self.model, params)
        generator.append_tokens(prompts.astype(np.int32))
        return generator

    def generate(self, prompts: list[list[int]], output: int, sampling: dict) -> list[int]:
        search = {key: value for key, value in sampling.items() if key != "ignore_eos"}  # `min_length` does that
        generator = self._start(np.array(prompts), len(prompts[0]) + output, do_sample=True, **search)
        while not generator.is_done():
            generator.generate_next_token()
        return [len(generator.get_sequence(row)) - len(prompt) for row, prompt in enumerate(prompts)]

    def logits(self, windows: np.ndarray, first: int) -> np.ndarray:
        """The model's head sees only the last token, so the text is forced on it a token at a time."""
        generator = self._start(windows[:, : first + 1], windows.shape[1] + 1)
        found = [generator.get_logits().copy()]
        for tokens in windows[:, first + 1 :].T:
            forced = np.zeros_like(found[0])
            forced[np.arange(len(tokens)), 0, tokens] = 1
            generator.set_logits(forced)
            generator.generate_next_token()
            found.append(generator.get_logits().copy())
        return np.concatenate(found, axis=1)


def main() -> None:
    runtime, model, threads = sys.argv[1:]
    peer = {"openvino": OpenVino, "onnx": Onnx}[runtime](model, int(threads))

    def seconds(prompts: list[list[int]], output: int, sampling: dict) -> float:
        start = time.perf_counter()
        counts = peer.generate(prompts, output, sampling)
        if counts != [output] * len(prompts):
            raise SystemExit(f"{runtime} was asked for {output} tokens a prompt and gave {counts}")
        return time.perf_counter() - start

    def save_logits(windows: list[list[int]], first: int, file: str) -> None:
        np.save(file, peer.logits(np.array(windows), first))

    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps({"seconds": seconds, "save_logits": save_logits}[method](*arguments)), flush=True)


if __name__ == "__main__":
    main()
