"""The KV connector for vLLM. Name this module as `kv_connector_module_path`."""

from .connector import KvferryConnector

__all__ = ["KvferryConnector"]
