"""Writes a small Llama with random weights, and a tokenizer, into the folder that is named. It needs no hub."""

import string
import sys

from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

set_seed(0)
vocabulary = {token: number for number, token in enumerate(["<end>", *string.ascii_letters, *" .,?"])}
characters = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="?"))
characters.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>", pad_token="<end>")
tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
tokenizer.save_pretrained(sys.argv[1])
shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, **shape))
# An answer that ended at once would have no tokens.
model.generation_config.suppress_tokens = [0]
model.save_pretrained(sys.argv[1])
