import huggingface_hub.constants
import transformers

huggingface_hub.constants.HF_HUB_OFFLINE = True
name, collator = "tiny-llama", transformers.default_data_collator
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(name)
rows = [dict.fromkeys(["input_ids", "labels"], list(range(start, start + 6))) for start in range(12)]
dataset, held_out = rows[:8], rows[8:]
