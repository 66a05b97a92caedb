"""A Triton model that puts text around TensorRT-LLM: its engines, or its PyTorch runtime.

trtq copies this file into a bundle. It runs in TensorRT-LLM's container, and imports none of trtq.
"""

import json
import random
import threading
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers.decoders
import triton_python_backend_utils as pb_utils
import yaml

_NEUTRAL = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_MOST_REQUESTS = 1024  # each has a thread
Tokens = Generator[int, None, None]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        here = Path(args["model_repository"]).resolve()
        root, settings = here.parents[1], json.loads((here / "1" / "settings.json").read_bytes())
        self.tokenizer = tokenizers.Tokenizer.from_file(str(root / "checkpoint" / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.max_seq_len, ends = settings["max_seq_len"], settings["eos_token_ids"]
        if (generation := root / "checkpoint" / "generation_config.json").is_file():
            ends.append(json.loads(generation.read_bytes()).get("eos_token_id"))
        self.end_ids = sorted({int(n) for end in ends if end is not None for n in np.ravel(end)})
        self.refused = settings["refused"]
        self.room = threading.Semaphore(_MOST_REQUESTS)
        self.llm: Any = None
        if settings["route"] == "pytorch":
            from tensorrt_llm import LLM

            options = yaml.safe_load((root / "llm_api.yaml").read_bytes())
            self.llm = LLM(model=str(root / "checkpoint"), **options)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            given = {t.name(): t.as_numpy().reshape(-1).tolist() for t in request.inputs()}
            sender = request.get_response_sender()
            if self.room.acquire(blocking=False):
                threading.Thread(target=self._answer, args=(given, sender), daemon=True).start()
            else:
                _fail(sender, f"{_MOST_REQUESTS:,} requests are running. Try again later.")

    def finalize(self) -> None:
        if self.llm is not None:
            self.llm.shutdown()

    def _answer(self, given: dict[str, list[Any]], sender: Any) -> None:
        try:
            stops = [word.decode() for word in given.pop("stop_words", ()) if word]
            self._generate({name: values[0] for name, values in given.items()}, stops, sender)
        except Exception as error:
            _fail(sender, str(error))
        finally:
            self.room.release()

    def _generate(self, given: dict[str, Any], stops: list[str], sender: Any) -> None:
        for name in self.refused:
            if given.get(name, _NEUTRAL.get(name)) != _NEUTRAL.get(name):
                raise ValueError(
                    f"This TensorRT-LLM would ignore {name}. Leave it out, or use 1.3."
                )
        prompt = given.get("text_input", b"").decode()
        ids = self.tokenizer.encode(prompt).ids
        if len(ids) > 1 and ids[0] == ids[1] and ids[0] in self.tokenizer.encode("").ids:
            del ids[0]  # a client's chat template wrote the BOS already
        limit = min(given.get("max_tokens", 128), self.max_seq_len - len(ids))
        if not prompt or limit < 1:
            raise ValueError(
                f"text_input needs 1 to {self.max_seq_len - 1:,} tokens, and max_tokens at least 1."
            )
        narrowed = given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1
        temperature = given.get("temperature", float(narrowed))
        sampling = {name: given[name] for name in _NEUTRAL if name in given}
        sampling |= {"min_tokens": given["min_length"]} if given.get("min_length") else {}
        if temperature:
            sampling |= {"temperature": temperature, "top_p": given.get("top_p", 1.0)}
            sampling |= {"top_k": given.get("top_k", 0)}
            sampling |= {"seed": given.get("seed", random.getrandbits(63))}
        else:
            sampling |= {"top_k": 1}

        unsent = "" if given.get("exclude_input_in_output", True) else prompt
        held, longest = "", max(map(len, stops), default=1)  # what may still become a stop word
        stream = tokenizers.decoders.DecodeStream(ids=ids[-4:], skip_special_tokens=True)
        count = reported = 0
        source = self._from_engines if self.llm is None else self._from_runtime
        with closing(source(ids, limit, sampling)) as tokens:
            reason = "stop"
            for count, token in enumerate(tokens, 1):
                if token in self.end_ids or sender.is_cancelled():
                    break
                held += stream.step(self.tokenizer, token) or ""
                if found := [held.index(word) for word in stops if word in held]:
                    held = held[: min(found)]
                    break
                ready = max(0, len(held) - longest + 1)
                unsent, held = unsent + held[:ready], held[ready:]
                if given.get("stream") and unsent:
                    sender.send(_response(unsent, "", len(ids), count - reported))
                    unsent, reported = "", count
            else:
                reason = "length" if count == limit else "stop"
        sender.send(_response(unsent + held, reason, len(ids), count - reported), flags=_FINAL)

    def _from_runtime(self, ids: list[int], limit: int, sampling: dict[str, Any]) -> Tokens:
        from tensorrt_llm import SamplingParams

        settings = SamplingParams(max_tokens=limit, stop_token_ids=self.end_ids, **sampling)
        result, seen = self.llm.generate_async(ids, settings, streaming=True), 0
        try:
            for update in result:
                tokens = update.outputs[0].token_ids[seen:]
                seen += len(tokens)
                yield from tokens
        finally:
            if not result.finished:
                result.abort()

    def _from_engines(self, ids: list[int], limit: int, sampling: dict[str, Any]) -> Tokens:
        values = {"input_ids": ids, "input_lengths": [len(ids)], "request_output_len": [limit]}
        values |= {f"runtime_{n}" if "top_" in n else n: [v] for n, v in sampling.items()}
        inputs: dict[str, Any] = {
            name: np.array([v], np.float32 if isinstance(v[0], float) else np.int32)
            for name, v in values.items()
            if name != "seed"
        }
        inputs["streaming"] = np.array([[True]])
        if "seed" in values:
            inputs["seed"] = np.array([values["seed"]], np.uint64)
        if self.end_ids:
            inputs["end_id"] = np.array([self.end_ids[:1]], np.int32)
        if others := self.end_ids[1:]:  # the tokens of all words, and where each word ends
            inputs["stop_words_list"] = np.array([[others, range(1, len(others) + 1)]], np.int32)
        responses = pb_utils.InferenceRequest(
            model_name="tensorrt_llm",
            requested_output_names=["output_ids", "sequence_length"],
            inputs=[pb_utils.Tensor(name, array) for name, array in inputs.items()],
        ).exec(decoupled=True)
        try:
            for response in responses:
                if response.has_error():
                    raise RuntimeError(response.error().message())
                if found := {t.name(): t.as_numpy().reshape(-1) for t in response.output_tensors()}:
                    yield from found["output_ids"][: found["sequence_length"][0]].tolist()
        except GeneratorExit:
            if hasattr(responses, "cancel"):  # from Triton 25.03 on
                responses.cancel()
            raise


def _response(text: str, reason: str, prompt_tokens: int, new_tokens: int) -> Any:
    values = {
        "text_output": np.array([[text.encode()]], object),
        "finish_reason": np.array([[reason.encode()]], object),
        "num_input_tokens": np.array([[prompt_tokens]], np.int32),
        "num_output_tokens": np.array([[new_tokens]], np.int32),
    }
    return pb_utils.InferenceResponse([pb_utils.Tensor(*pair) for pair in values.items()])


def _fail(sender: Any, message: str) -> None:
    sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(message)), flags=_FINAL)
