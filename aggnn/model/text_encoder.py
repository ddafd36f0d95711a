"""Sentence embeddings of class and predicate names, for predicates outside the training vocabulary."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import batched

import torch
from torch import Tensor

from aggnn.data.json_io import quote_text
from aggnn.errors import InputError, get_first_line

TEXT_ENCODER, _REVISION = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
_BATCH_SIZE, _CACHED_NAME_LISTS = 64, 16


@lru_cache(_CACHED_NAME_LISTS)
def embed_names(names: tuple[str, ...]) -> Tensor:
    """Return a unit vector for each of `names`, as fp32 [n, 384] on the CPU. The first use downloads 90 MB."""
    return torch.cat(list(map(_load_text_encoder(), batched(names, _BATCH_SIZE))))


@cache
def _load_text_encoder() -> Callable[[Sequence[str]], Tensor]:
    """Return a function that embeds one batch of names."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_ENCODER, revision=_REVISION)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            model = transformers.AutoModel.from_pretrained(TEXT_ENCODER, revision=_REVISION, use_safetensors=True)
    except Exception as error:  # the hub client and its HTTP library each have their own exception types
        raise InputError(
            f"cannot download the text encoder {TEXT_ENCODER} from huggingface.co ({get_first_line(error)}); check the "
            "connection, or fill the Hugging Face cache on a machine that has one"
        ) from None

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def embed_batch(names: Sequence[str]) -> Tensor:
        tokens = tokenizer([name.replace("_", " ") for name in names], padding=True, verbose=False, return_tensors="pt")
        if (length := tokens["input_ids"].shape[1]) > model.config.max_position_embeddings:
            raise InputError(f"the name {quote_text(max(names, key=len))} has {length} tokens; shorten it")
        states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    return embed_batch
