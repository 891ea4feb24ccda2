"""The parts of the trainers in `loader.trainer`."""
