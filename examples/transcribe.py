"""A script for `opcov run`, as Whisper's model card would have it. The sound is a made-up chirp."""

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor

processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
time = np.arange(48000) / 16000
audio = np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(3 * time) ** 2
features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
ids = model.generate(features, max_new_tokens=12)
print(processor.batch_decode(ids, skip_special_tokens=True))
