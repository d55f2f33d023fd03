"""vLLM's model worker, on transformers: the forward pass and the sampler. All the rest is vLLM's own.

It has no paged KV cache, LoRA, logprobs or penalties. STEP_DELAY adds that many seconds to each step.
"""

import os
import time

import numpy as np
import plain_scripts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker import worker_base

STEP_DELAY = float(os.environ.get("STEP_DELAY", 0))


class Sequence:
    """One request's tokens and sampler."""

    def __init__(self, request, model, tokenizer):
        self._model, self._tokenizer, self._params = model, tokenizer, request.sampling_params
        self.ids = list(request.prefill_token_ids)
        self.scheduled = request.num_computed_tokens
        self._prompt_length = len(self.ids)
        self._script = plain_scripts.named_in(tokenizer.decode(self.ids))
        self._kv_cache = DynamicCache()
        self._random = torch.Generator()
        if self._params.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(self._params.seed)

    def advance(self, allowed):
        """Appends a token and returns it. `allowed` is the grammar's mask over the vocabulary."""
        token = self._scripted(allowed)
        self.ids.append(self._sampled(allowed) if token is None else token)
        return self.ids[-1]

    def _scripted(self, allowed):
        rest = self._script and plain_scripts.remainder(self._script, self._tokenizer.decode(self.ids))
        if rest is None:
            return None
        for text in (rest, rest.lstrip()):  # a grammar may forbid leading whitespace
            ids = self._tokenizer.encode(text[:40], add_special_tokens=False)
            token = ids[0] if ids else self._tokenizer.eos_token_id
            if allowed[token]:
                return token
        return None

    def _sampled(self, allowed):
        params, uncached = self._params, torch.tensor([self.ids[self._kv_cache.get_seq_length() :]])
        logits = self._model(uncached, past_key_values=self._kv_cache, logits_to_keep=1).logits[0, -1]
        logits[~allowed] = -torch.inf
        if len(self.ids) - self._prompt_length < params.min_tokens:
            logits[list(params.all_stop_token_ids)] = -torch.inf
        if params.temperature < 1e-5:
            return int(logits.argmax())
        top_k = params.top_k if params.top_k > 0 else 200
        probabilities, tokens = (logits / params.temperature).softmax(-1).topk(top_k)
        probabilities[probabilities.cumsum(0) - probabilities > params.top_p] = 0
        return int(tokens[torch.multinomial(probabilities, 1, generator=self._random)])


class PlainWorker(worker_base.WorkerBase):
    def init_device(self):
        torch.set_num_threads(1)
        self._sequences = {}

    def load_model(self, **_):
        self._model = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32)
        self._tokenizer = AutoTokenizer.from_pretrained(self.model_config.model)

    def execute_model(self, step):
        """Takes the scheduler's plan. Returning None makes vLLM call `sample_tokens` next."""
        for request_id in step.finished_req_ids:
            self._sequences.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            self._sequences[request.req_id] = Sequence(request, self._model, self._tokenizer)
        self._scheduled = step.num_scheduled_tokens
        return None if self._scheduled else EMPTY_MODEL_RUNNER_OUTPUT

    @torch.inference_mode()
    def sample_tokens(self, grammar):
        bitmasks = {}
        if grammar:
            bitmasks = dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False))
        tokens = []
        for request_id, count in self._scheduled.items():
            sequence = self._sequences[request_id]
            sequence.scheduled += count
            prefilled = sequence.scheduled >= len(sequence.ids)  # a long prompt takes several steps
            tokens.append([sequence.advance(self._allowed(bitmasks.get(request_id)))] if prefilled else [])
        time.sleep(STEP_DELAY)
        return ModelRunnerOutput(req_ids=list(self._scheduled), sampled_token_ids=tokens)

    def _allowed(self, bitmask):
        size = self._model.config.vocab_size
        if bitmask is None:
            return torch.ones(size, dtype=torch.bool)
        bits = np.unpackbits(np.ascontiguousarray(bitmask).view(np.uint8), bitorder="little")
        return torch.from_numpy(bits[:size].astype(bool))

    # The rest of the interface concerns hardware and caches that this worker does not have.

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return [layout.name for layout in worker_base.get_supported_kv_cache_layouts([])]

    def initialize_from_config(self, config):
        pass

    def compile_or_warm_up_model(self):
        return worker_base.CompilationTimes(0.0, 0.0)

    def take_draft_token_ids(self):
        return None

    def reset_encoder_cache(self):
        pass
