"""A random OWL with a few thousand weights, in the file format of transformers."""

import json
import string

import torch
import transformers


def write_owl(directory, model_type="owlvit", seed=0):
    """Save a random model of `model_type` and its tokenizer in `directory`, and return the model."""
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: index for index, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    encoder_config = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    text_config = encoder_config | {"vocab_size": len(vocabulary), "bos_token_id": 53, "eos_token_id": 54}
    name = "OwlViT" if model_type == "owlvit" else "Owlv2"
    config = getattr(transformers, f"{name}Config")(
        text_config=text_config, vision_config=encoder_config | {"image_size": 64, "patch_size": 16}, projection_dim=32
    )
    torch.manual_seed(seed)
    model = getattr(transformers, f"{name}ForObjectDetection")(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, float(parameter.dim() == 1 and bool((parameter == 1).all())), 0.1)
    model.save_pretrained(directory)
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    (directory / "merges.txt").write_text("#version: 0.2\n")
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer", "pad_token": "!"}')
    return model
