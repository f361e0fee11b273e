"""A socket folder for each Kubernetes claim. A pod has only its own mounted, which is how it is known."""

import logging
import os
import shutil
import socket

from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.link import Listener
from gpuquota.broker.daemon.folder import SocketFolder
from gpuquota.broker.serving.control import Control
from gpuquota.quota import claims, wire
from gpuquota.quota.errors import Error
from gpuquota.quota.folder import CONTROL_SOCKET_NAME, claim_folder
from gpuquota.quota.rules import instructions

_log = logging.getLogger(__name__)


class ClaimFolders:
    def __init__(self, main_path: str, engine: Engine, shims: Listener, control: Control) -> None:
        self._main_path = main_path
        self._shims = shims
        self._control = control
        self._open: dict[str, SocketFolder] = {}
        engine.on(instructions.OpenClaimFolder, lambda step: self._listen(step.claim))
        engine.on(instructions.CloseClaimFolder, lambda step: self._remove(step.claim))

    def _listen(self, claim: str) -> None:
        if claim in self._open and not self._open[claim].missing():
            return
        folder, uid = SocketFolder(path=claim_folder(self._main_path, claim)), claims.user_id(claim)
        try:
            # Any uid of the pod may connect, and none of the machine's users can get there.
            for path, mode in ((os.path.dirname(folder.path), 0o700), (folder.path, 0o755)):
                os.makedirs(path, mode, exist_ok=True)
                os.chmod(path, mode)
            self._control.listen(folder.listen(CONTROL_SOCKET_NAME, socket.SOCK_STREAM), uid)
            self._shims.listen(folder.listen(wire.SOCKET_NAME, socket.SOCK_SEQPACKET), uid)
        except (OSError, Error) as error:
            return _log.error("the pod of claim %s cannot reach the broker: %s", claim, error)
        self._open[claim] = folder

    def _remove(self, claim: str) -> None:
        self._open.pop(claim, None)
        self._shims.stop(uid := claims.user_id(claim))
        self._control.stop(uid)
        shutil.rmtree(claim_folder(self._main_path, claim), ignore_errors=True)
