"""A transformers decoder that generates with a KV cache: small kernels, and a wait each token."""

import torch  # type: ignore[import-not-found, unused-ignore]
import transformers  # type: ignore[import-not-found, unused-ignore]

from .model import TINY_ON_CPU, Step
from .torch_model import DEVICE, TorchModel, half_precision

# At full size it has 1.1 billion parameters.
LAYERS, WIDTH, HEADS, VOCABULARY = (2, 64, 4, 256) if TINY_ON_CPU else (22, 2048, 32, 32000)
BATCH, PROMPT_TOKENS = (2, 8) if TINY_ON_CPU else (8, 256)
NEW_TOKENS = 12


class Decoder(TorchModel):
    def versions(self) -> str:
        return f"{super().versions()}, transformers {transformers.__version__}"

    def build(self) -> Step:
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=WIDTH * 11 // 4,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=4,
            pad_token_id=0,
        )
        with torch.device(DEVICE):
            model = transformers.LlamaForCausalLM(config).to(half_precision()).eval()
        prompts = torch.randint(3, VOCABULARY, (BATCH, PROMPT_TOKENS))

        def step() -> object:
            tokens = prompts.to(DEVICE)
            answers = model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=False,
                use_cache=True,
                # Random weights may choose to stop, and every step has to be the same work.
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
            )
            return answers.tolist()

        return step


if __name__ == "__main__":
    Decoder().serve()
