"""Where an SPE host enters a driver."""

from collections.abc import Callable, Mapping
from typing import Any

from sphered.api.channel import DriverChannel, Exchange
from sphered.api.job import Job
from sphered.api.params import checked_params


def run_driver(function: Callable[..., object], call: Exchange, params: Mapping[str, Any]) -> None:
    checked = checked_params(function, params)
    function(Job(DriverChannel(call)), **checked)
