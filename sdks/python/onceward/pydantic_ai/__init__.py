"""Pydantic AI on Onceward: a durable engine, as one capability of an agent."""

from ._durability import OncewardDurability

__all__ = ["OncewardDurability"]
