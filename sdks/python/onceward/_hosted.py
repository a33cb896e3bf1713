"""Requests in which the provider itself acts on the world, in the JSON of OpenAI's and Anthropic's APIs."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

_HIDDEN = "[not stored]"
_CREDENTIALS = ("authorization", "authorization_token", "headers")
_ADDRESSES = ("server_url", "url")


def acts(body: Mapping[str, Any]) -> str | None:
    """What makes the provider act in this request, if anything does."""
    if body.get("mcp_servers"):
        return "a hosted MCP server"
    # A tool can also be added by an item of the input, so the whole request is searched.
    for part in _objects(body):
        if _is_mcp_tool(part):
            return f"the hosted MCP server {part.get('server_label')}"
        if _has_domain_secrets(part):
            return "a hosted container that holds secrets for other sites"
    if body.get("background"):
        return "a response in the background"
    return "a conversation that the provider keeps" if body.get("conversation") else None


def makes_images(body: Mapping[str, Any]) -> bool:
    return any(part.get("type") == "image_generation" for part in _objects(body))


def without_secrets(value: Any) -> Any:
    """A request or a reply without what lets the provider into other servers. Of an address it keeps the host."""
    if isinstance(value, list | tuple):
        return [without_secrets(it) for it in value]
    if not isinstance(value, Mapping):
        return value
    kept = {name: without_secrets(it) for name, it in value.items()}
    if isinstance(kept.get("mcp_servers"), list):
        kept["mcp_servers"] = [_server(it) if isinstance(it, dict) else it for it in kept["mcp_servers"]]
    if _has_domain_secrets(kept):
        kept["domain_secrets"] = [dict(it, value=_HIDDEN) for it in kept["domain_secrets"]]
    return _server(kept) if _is_mcp_tool(kept) else kept


def _server(server: dict[str, Any]) -> dict[str, Any]:
    hidden = {name: {} if name == "headers" else _HIDDEN for name in _CREDENTIALS if server.get(name)}
    # Some services hand out an address with the key in its path.
    addresses = {name: urlsplit(server[name]) for name in _ADDRESSES if isinstance(server.get(name), str)}
    return server | hidden | {name: f"{it.scheme}://{it.netloc.rpartition('@')[2]}" for name, it in addresses.items()}


def _is_mcp_tool(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "mcp" and "server_label" in part


def _has_domain_secrets(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "allowlist" and bool(part.get("domain_secrets"))


def _objects(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for it in value:
            yield from _objects(it)
