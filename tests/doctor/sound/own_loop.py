# --gpu RTX4090 --model Llama-3.2-1B
from dataclasses import dataclass, field

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM


@dataclass
class Settings:
    name: str = "meta-llama/Llama-3.2-1B"
    batch: int = 4
    block_size: int = 2**9
    epochs: int = 2
    targets: list = field(default_factory=lambda: [f"{each}_proj" for each in ("q", "k", "v")])


class Tuner:
    def __init__(self, settings):
        self.settings = settings
        base = AutoModelForCausalLM.from_pretrained(settings.name, dtype="bfloat16").to("cuda")
        self.model = get_peft_model(base, LoraConfig(r=32, target_modules=settings.targets))

    def fit(self, rows):
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        for _epoch in range(self.settings.epochs):
            for batch in DataLoader(rows, batch_size=self.settings.batch, shuffle=True):
                with torch.autocast("cuda", dtype=torch.bfloat16):
                    self.model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()


block_size = Settings().block_size
Tuner(Settings(batch=8)).fit(torch.load("blocks.pt"))
