"""Cerebras-style YAML configs, translated into the library's interface."""
