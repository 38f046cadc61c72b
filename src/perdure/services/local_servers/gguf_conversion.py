"""Converts a safetensors checkpoint with the SmolLM2 or SmolLM3 architecture to 8-bit GGUF, in batches of rows."""

import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from perdure.core.errors import PerdureError

SHARD_INDEX_FILE = "model.safetensors.index.json"
REQUIRED_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
METADATA_FILES = (*REQUIRED_FILES, "chat_template.jinja", SHARD_INDEX_FILE)
BYTES_PER_VALUE = {"BF16": 2, "F16": 2, "F32": 4}
VALUES_PER_BATCH = 1 << 18
_Q8_BLOCK_SIZE = 32
# The pre-tokenizer pattern of Llama 3, which SmolLM3 also uses.
_LLAMA_3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

type ProgressCallback = Callable[[int], None]  # receives the number of bytes read since its previous call


@dataclass(frozen=True)
class Tensor:
    """The location, shape and data type of one tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def quantization_type(self) -> gguf.GGMLQuantizationType:
        """Q8_0 for a matrix whose rows divide into whole blocks, and F32 for any other tensor."""
        is_block_aligned = len(self.shape) == 2 and self.shape[1] % _Q8_BLOCK_SIZE == 0
        return gguf.GGMLQuantizationType.Q8_0 if is_block_aligned else gguf.GGMLQuantizationType.F32

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the tensor's bytes in the GGUF file."""
        return gguf.quants.quant_shape_to_byte_shape(self.shape, self.quantization_type)


class Checkpoint:
    """A safetensors checkpoint. Only its metadata is read at first, so it can be rejected before a large download.

    Args:
        directory: The directory of the checkpoint.
        name: The model's name, for the GGUF metadata and for error messages.
        file_names: The files that `directory` contains, or will contain after the download.

    Raises:
        PerdureError: A file is missing, or the architecture is unsupported.
    """

    def __init__(self, directory: Path, name: str, file_names: Collection[str]) -> None:
        self.directory = directory
        self.name = name
        if missing_files := [file_name for file_name in REQUIRED_FILES if file_name not in file_names]:
            raise self._build_error(f"it has no GGUF file and no {missing_files[0]}")

        self.config = self._read_json("config.json")
        self.tokenizer = self._read_json("tokenizer.json")
        self.rope_config = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        self._validate_architecture()

        shard_index = self._read_json(SHARD_INDEX_FILE) if SHARD_INDEX_FILE in file_names else {}
        self.weight_files: list[str] = sorted(set(shard_index.get("weight_map", {}).values())) or ["model.safetensors"]
        if missing_files := [file_name for file_name in self.weight_files if file_name not in file_names]:
            raise self._build_error(f"it has no {missing_files[0]}")

    def write_gguf(self, output_path: Path, advance_progress: ProgressCallback) -> None:
        """Write the quantized model to `output_path`. `advance_progress` can raise to cancel the conversion."""
        writer = gguf.GGUFWriter(output_path, self.config["model_type"])
        try:
            tensors = self._list_tensors()
            self._add_model_metadata(writer)
            self._add_tokenizer_metadata(writer)
            self._add_tensor_metadata(writer, tensors)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors:
                writer.write_tensor_data(self._quantize_tensor(tensor, advance_progress))
        except (SafetensorError, KeyError, ValueError) as error:
            raise self._build_error(f"its files are damaged or incomplete ({type(error).__name__}: {error})") from error
        finally:
            writer.close()

        # Report the headers and the skipped tensors too, so that the progress reaches the size of the files.
        tensor_bytes = sum(math.prod(tensor.shape) * BYTES_PER_VALUE[tensor.dtype] for tensor in tensors)
        advance_progress(self.measure_weight_files() - tensor_bytes)

    def measure_weight_files(self) -> int:
        """Return the total size of the safetensors files in bytes."""
        return sum((self.directory / file_name).stat().st_size for file_name in self.weight_files)

    def _build_error(self, reason: str) -> PerdureError:
        return PerdureError(
            f"Cannot convert {self.name}: {reason}. Perdure converts only models like SmolLM2 and SmolLM3. "
            "Use a GGUF build of the model: local:OWNER/REPO-GGUF or local:FILE.gguf."
        )

    def _read_json(self, file_name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.directory / file_name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._build_error(f"its {file_name} cannot be read ({error})") from error

    def _validate_architecture(self) -> None:
        architecture = self.config.get("model_type")
        if architecture not in ("llama", "smollm3"):
            raise self._build_error(f"its architecture is {architecture!r}")
        if self.config.get("no_rope_layer_interval", 4) != 4:  # llama.cpp hard-codes this interval
            raise self._build_error("its layers without rotary embeddings are not every fourth")
        for feature in ("attention_bias", "mlp_bias", "quantization_config", "use_sliding_window"):
            if self.config.get(feature):
                raise self._build_error(f"it uses {feature}")
        if self.rope_config.get("rope_type", self.rope_config.get("type", "default")) != "default":
            raise self._build_error("it uses scaled rotary embeddings")
        if not self._pre_tokenizer:
            raise self._build_error("its tokenizer differs from those of SmolLM2 and SmolLM3")

    @property
    def _pre_tokenizer(self) -> str | None:
        """llama.cpp's name for the pre-tokenizer, or None if unknown. A wrong name would silently degrade output."""
        match (self.tokenizer.get("pre_tokenizer") or {}).get("pretokenizers"):
            case [{"type": "Digits"}, {"type": "ByteLevel"}]:
                return "smollm"
            case [{"type": "Split", "pattern": {"Regex": split_pattern}}, {"type": "ByteLevel"}]:
                return "llama-bpe" if split_pattern == _LLAMA_3_SPLIT_PATTERN else None
        return None

    @property
    def _head_size(self) -> int:
        return int(self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"])

    def _list_tensors(self) -> list[Tensor]:
        tensors = []
        for file_name in self.weight_files:
            path = self.directory / file_name
            with safe_open(path, "np") as weights:
                for name in weights.offset_keys():
                    tensor_slice = weights.get_slice(name)
                    if not name.endswith(".inv_freq"):  # llama.cpp computes these itself
                        tensors.append(Tensor(path, name, tuple(tensor_slice.get_shape()), tensor_slice.get_dtype()))
        return tensors

    def _add_model_metadata(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_name(self.name)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self.rope_config.get("rope_theta") or config.get("rope_theta", 10_000))

    def _add_tokenizer_metadata(self, writer: gguf.GGUFWriter) -> None:
        vocabulary = self.tokenizer["model"]["vocab"]
        tokens_by_id = {token_id: (text, gguf.TokenType.NORMAL) for text, token_id in vocabulary.items()}
        for token in self.tokenizer["added_tokens"]:
            token_type = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
            tokens_by_id[token["id"]] = (token["content"], token_type)
        tokens = [
            tokens_by_id.get(token_id, (f"[PAD{token_id}]", gguf.TokenType.UNUSED))
            for token_id in range(self.config["vocab_size"])
        ]

        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer or "")
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([token_type for _, token_type in tokens])
        special_vocabulary = gguf.SpecialVocab(self.directory, load_merges=True)
        special_vocabulary.add_special_token.setdefault("bos", False)
        special_vocabulary.add_to_gguf(writer, quiet=True)

    def _add_tensor_metadata(self, writer: gguf.GGUFWriter, tensors: list[Tensor]) -> None:
        name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.config["num_hidden_layers"])
        for tensor in tensors:
            gguf_name = name_map.get_name(tensor.name, try_suffixes=[".weight"])
            if gguf_name is None or tensor.dtype not in BYTES_PER_VALUE:
                raise self._build_error(f"it has an unexpected tensor, {tensor.name} of {tensor.dtype}")
            shape = tensor.stored_shape
            writer.add_tensor_info(
                gguf_name, shape, np.dtype(np.uint8), math.prod(shape), raw_dtype=tensor.quantization_type
            )

    def _quantize_tensor(self, tensor: Tensor, advance_progress: ProgressCallback) -> NDArray[np.uint8]:
        is_rotary = tensor.name.endswith(("q_proj.weight", "k_proj.weight"))
        row_count = tensor.shape[0]
        batch_row_count = self._head_size if is_rotary else max(1, VALUES_PER_BATCH // math.prod(tensor.shape[1:]))
        batches = []
        # Reopening the file for each tensor unmaps the pages of the previous tensors.
        with safe_open(tensor.path, "np") as weights:
            tensor_slice = weights.get_slice(tensor.name)
            for start in range(0, row_count, batch_row_count):
                values = tensor_slice[start : min(start + batch_row_count, row_count)]
                advance_progress(values.nbytes)
                if is_rotary:
                    # Hugging Face stores a head's rotary pairs as two halves, and llama.cpp expects them interleaved.
                    values = np.stack(np.split(values, 2), axis=1).reshape(values.shape)
                batches.append(gguf.quants.quantize(values.astype(np.float32), tensor.quantization_type).view(np.uint8))
        return np.concatenate(batches)
