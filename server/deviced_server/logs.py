"""Logs as records of named fields, in which no client's text can pass for a line of its own."""

import datetime
import json
import logging
import re

_logger = logging.getLogger("deviced")
_BARE = re.compile(r"[\w./:-]+", re.ASCII)


def start(level: str, as_json: bool, **in_each: object) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json, in_each))
    logging.basicConfig(handlers=[handler], force=True)
    _logger.setLevel(level.upper())


def info(event: str, /, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warning(event: str, /, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


def debug(event: str, /, **fields: object) -> None:
    _logger.debug(event, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, in_each: dict[str, object]) -> None:
        self._as_json, self._in_each = as_json, in_each

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": moment.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **self._in_each,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields, default=str)
        texts = {name: str(value) for name, value in fields.items()}
        return " ".join(
            f"{k}={x if _BARE.fullmatch(x) else json.dumps(x)}" for k, x in texts.items()
        )
