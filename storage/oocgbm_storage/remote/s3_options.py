"""The options with which s3fs is opened."""

import os
from typing import Any
from urllib.parse import unquote

from oocgbm_storage.remote.credentials import Url

_CHECKSUMS = "request_checksum_calculation"


def s3_options(url: Url, options: dict[str, Any], connections: int) -> dict[str, Any]:
    """Return the options with which s3fs is opened: the user's, over oocgbm's defaults."""
    options = dict(options)
    if url.user:
        options["key"], options["secret"] = map(unquote, url.user.removesuffix("@").split(":", 1))
    config: dict[str, Any] = {"max_pool_connections": connections, "retries": {"total_max_attempts": 1}}
    if _should_omit_checksums(options):
        config[_CHECKSUMS] = "when_required"
    return options | {"config_kwargs": config | dict(options.get("config_kwargs") or {})}


def _should_omit_checksums(options: dict[str, Any]) -> bool:
    """Return whether to turn off the CRC32 that botocore adds from 1.36, which only Amazon is sure to accept.

    Without that checksum, the request's signature covers its body.
    """
    from botocore.config import Config
    from botocore.session import Session

    session = Session(profile=options.get("profile"))
    profile = session.get_scoped_config()
    if _CHECKSUMS not in Config.OPTION_DEFAULTS or _CHECKSUMS in profile or os.getenv(f"AWS_{_CHECKSUMS.upper()}"):
        return False
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    in_order_of_precedence = (
        options.get("endpoint_url"),
        (options.get("client_kwargs") or {}).get("endpoint_url"),
        os.getenv("AWS_ENDPOINT_URL_S3"),
        os.getenv("AWS_ENDPOINT_URL"),
        services.get("s3", {}).get("endpoint_url"),
        profile.get("endpoint_url"),
    )
    endpoint = next(filter(None, in_order_of_precedence), None)
    return endpoint is not None and ".amazonaws.com" not in endpoint
