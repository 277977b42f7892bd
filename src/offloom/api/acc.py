"""`acc`: OpenACC's directives as calls, and its routines as attributes."""

from offloom.api.acc_queues import QueueRoutines
from offloom.api.acc_routines import DataRoutines, DeviceRoutines
from offloom.api.standard import Standard
from offloom.directives import openacc
from offloom.directives.model import Construct


class OpenACC(Standard, DeviceRoutines, DataRoutines, QueueRoutines):
    def _parse(self, text: str) -> Construct:
        return openacc.parse(text)

    def __repr__(self) -> str:
        return "offloom.acc"


acc = OpenACC()
