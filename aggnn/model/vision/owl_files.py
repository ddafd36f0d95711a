"""An OWL detector's files, from the Hugging Face hub or a directory. A run stores only their revision and digest."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # it imports its submodules lazily
import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from aggnn.config import VisionSettings
from aggnn.data.json_io import quote_text, read_json
from aggnn.errors import InputError, get_first_line
from aggnn.model.skip_init import SkipInitMode
from aggnn.runtime.user_cache import get_cache_directory

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
# The vocabulary comes last, so that an interrupted download does not look complete.
_TOKENIZER = "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json", "vocab.json", "merges.txt"
_VOCABULARY_FORMATS = ["tokenizer.json"], ["vocab.json", "merges.txt"]
_ADVICE = "name an OWL-ViT or OWLv2, such as google/owlvit-base-patch32"
_TEXT_BATCH_SIZE = 256

logger = logging.getLogger("aggnn")


class VisionConfig(msgspec.Struct):
    """The `vision_config` of `config.json`. The defaults are those of transformers, which omits them on saving."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 768
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5


class _Config(msgspec.Struct):
    model_type: str = ""
    vision_config: dict[str, Any] | None = None


class OwlFiles:
    """The validated files of `settings.detector_name`, downloaded if necessary.

    Only JSON, text and safetensors files are downloaded or read, so none can run code. `pinned_settings` are the
    overrides that identify exactly these files.

    Raises:
        InputError: if the files are unavailable, are not an OWL's, or do not have `settings.digest`.
    """

    def __init__(self, settings: VisionSettings) -> None:
        self.name = name = settings.detector_name
        is_local = os.path.isabs(name) or (not settings.revision and os.path.isdir(name))
        if is_local and not os.path.isdir(name):
            raise InputError(f"the detector directory {name} does not exist; restore it, or correct its name")
        self.directory = Path(name).resolve() if is_local else _fetch_file(name, settings.revision or None, _CONFIG)
        config, self._weights_path = read_json(self.directory / _CONFIG, _Config), self.directory / _WEIGHTS
        self.model_type, is_owl = config.model_type, config.model_type in ("owlvit", "owlv2")
        self.vision_config = msgspec.convert(config.vision_config or {}, VisionConfig) if is_owl else VisionConfig()
        if not is_owl or self.vision_config.hidden_act not in ("quick_gelu", "gelu"):
            raise InputError(f"{name} has model_type {quote_text(self.model_type)}, not a supported OWL; {_ADVICE}")
        self.revision = "" if is_local else self.directory.name
        if not is_local:
            _fetch_file(name, self.revision, _WEIGHTS)
        if not self._weights_path.is_file():
            raise InputError(f"{name} has no {_WEIGHTS}, and other formats can run code; save it as safetensors")
        digest = _compute_digest(self._weights_path)
        if settings.digest not in ("", digest):
            advice = "restore them" if is_local else f"delete {self._weights_path.resolve()} to download them again"
            raise InputError(f"the weights of {name} have changed since the run was trained on them; {advice}")
        self.pinned_settings = {
            "vision.detector": str(self.directory) if is_local else name,
            "vision.revision": self.revision,
            "vision.digest": digest,
            "vision.image_size": self.vision_config.image_size,
        }

    def load_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Load the weights whose names start with `prefix`, as fp32 and with `prefix` removed."""
        try:
            with safe_open(self._weights_path, "pt") as file:
                names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
                tensors = {name.removeprefix(prefix): file.get_tensor(name).float() for name in names}
        except SafetensorError as error:
            raise InputError(f"{self._weights_path}: cannot be read ({error}); download it again") from None
        if not tensors:
            raise InputError(f"{self.name} lacks the weights {prefix}*, so it is not a complete detector; {_ADVICE}")
        return tensors

    @torch.no_grad()
    def encode_queries(self, names: Sequence[str]) -> Tensor:
        """Encode `names` as unit vectors [len(names), text width]. A bare name does better than "a photo of a ..."."""
        import transformers

        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            config = transformers.AutoConfig.from_pretrained(self.directory, local_files_only=True).text_config
            model_class = transformers.OwlViTTextModel if self.model_type == "owlvit" else transformers.Owlv2TextModel
            with SkipInitMode():
                encoder = model_class(config).text_model.eval()
            stored = self.load_tensors(f"{self.model_type}.text_model.")
            encoder.load_state_dict({name: stored[name] for name in encoder.state_dict()})
            if self.revision and not _has_tokenizer(self.directory):  # transformers caches a model without it
                with _translate_hub_errors(self.name, "tokenizer files"):
                    _download_tokenizer(self.name, self.revision)
            if not _has_tokenizer(self.directory):
                raise InputError(f"{self.name} has no tokenizer; save its processor into that directory too")
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.directory, local_files_only=True)
            tokens, name_indices, weights = _tokenize_names(tokenizer, names, config.max_position_embeddings)
            batches = zip(
                *(tokens[key].split(_TEXT_BATCH_SIZE) for key in ("input_ids", "attention_mask")), strict=True
            )
            pooled = torch.cat([encoder(input_ids=ids, attention_mask=mask).pooler_output for ids, mask in batches])
            pooled = pooled.new_zeros(len(names), pooled.shape[1]).index_add(0, name_indices, pooled * weights[:, None])
            projection = self.load_tensors(f"{self.model_type}.text_projection.")["weight"]
            return torch.nn.functional.normalize(pooled @ projection.T, dim=1)


def _tokenize_names(tokenizer: Any, names: Sequence[str], max_length: int) -> tuple[Any, Tensor, Tensor]:
    """Split `names` into windows of `max_length` tokens, which is the text encoder's context length.

    Returns:
        The windows' tokens, each window's index in `names`, and its fraction of that name's tokens.
    """
    options = {"padding": "max_length", "truncation": True, "return_overflowing_tokens": True, "return_tensors": "pt"}
    tokens = tokenizer([name.replace("_", " ") for name in names], max_length=max_length, **options)
    name_indices, special_count = tokens["overflow_to_sample_mapping"], tokenizer.num_special_tokens_to_add()
    if long_names := [names[index] for index in (name_indices.bincount() > 1).nonzero()[:, 0].tolist()]:
        logger.warning(
            "class name %s%s exceeds the %d tokens that the detector reads at once, so its query is the mean of its "
            "parts; a shorter name is more precise",
            quote_text(long_names[0]),
            f" (and {len(long_names) - 1:,} more)" * (len(long_names) > 1),
            max_length - special_count,
        )
    token_counts = (tokens["attention_mask"].sum(1) - special_count).clamp(min=1).float()
    return tokens, name_indices, token_counts / name_indices.bincount(token_counts)[name_indices]


def _has_tokenizer(directory: Path) -> bool:
    return any(all((directory / name).exists() for name in files) for files in _VOCABULARY_FORMATS)


def _download_tokenizer(name: str, revision: str) -> None:
    """Download those tokenizer files that the repository `name` has at `revision` and the cache lacks."""
    for filename in _TOKENIZER:
        with suppress(hub.errors.RemoteEntryNotFoundError):
            hub.hf_hub_download(name, filename, revision=revision)


def _find_cached_snapshot(name: str) -> Path | None:
    """Return the most recently downloaded snapshot of the repository `name` that has the config and the weights."""
    repository = Path(hub.constants.HF_HUB_CACHE, hub.file_download.repo_folder_name(repo_id=name, repo_type="model"))
    weights = [path for path in repository.glob(f"snapshots/*/{_WEIGHTS}") if path.with_name(_CONFIG).exists()]
    return max(weights, key=lambda path: path.lstat().st_mtime).parent if weights else None


def _fetch_file(name: str, revision: str | None, filename: str) -> Path:
    """Return the snapshot directory that holds `filename`. A cached file of a pinned `revision` needs no network."""
    with _translate_hub_errors(name, filename):
        if revision and isinstance(cached := hub.try_to_load_from_cache(name, filename, revision=revision), str):
            return Path(cached).parent
        if revision and filename == _WEIGHTS:
            logger.info("downloading the detector %s from huggingface.co, once", name)
            _download_tokenizer(name, revision)  # now, so that new class names work offline later
        try:
            return Path(hub.hf_hub_download(name, filename, revision=revision)).parent
        except hub.errors.LocalEntryNotFoundError:
            # A download by commit hash, such as the starter's, records no refs/main for the hub client to follow.
            if revision or not (snapshot := _find_cached_snapshot(name)):
                raise
            logger.warning("huggingface.co is unreachable: using the cached revision %s of %s", snapshot.name, name)
            return snapshot


@contextmanager
def _translate_hub_errors(name: str, filename: str) -> Iterator[None]:
    """Raise `InputError` for any error of the hub client while it fetches `filename` from the repository `name`."""
    try:
        yield
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        message = f"{quote_text(name)} is neither a directory nor a public model on huggingface.co; {_ADVICE}"
        raise InputError(message) from None
    except hub.errors.RemoteEntryNotFoundError:
        raise InputError(f"{name} has no {filename} on huggingface.co; {_ADVICE}") from None
    except Exception as error:  # the hub client and its HTTP library each have their own exception types
        raise InputError(
            f"cannot download the detector {quote_text(name)} from huggingface.co "
            f"({filename}: {get_first_line(error.__cause__ or error)}); "
            "check its name and the connection, or fill the Hugging Face cache on a machine that has one"
        ) from None


def _compute_digest(path: Path) -> str:
    """Return the SHA-256 of the file `path`. It takes up to a second, so it is cached under the file's metadata."""
    stat = path.stat()
    key = ascii((str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    cache_name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.sha256"
    with suppress(OSError, InputError):
        if len(digest := (get_cache_directory() / cache_name).read_text()) == 64:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError, InputError):  # prediction needs no writable directory
        (get_cache_directory() / cache_name).write_text(digest)
    return digest
