"""The probe, in a worker whose connector does not know the order within any page."""

from kvferry.vllm import description
from probe import Probe  # noqa: F401

description.attention_planes = lambda *_: None
