"""The architectures of transformers, timm and diffusers, small enough to bundle them all."""
