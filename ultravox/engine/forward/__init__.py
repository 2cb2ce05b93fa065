"""The packed forward: packing, attention, the LLM families and the runner."""
