"""The driver's requests to the node's broker. Each has a timeout, and none starts a broker."""

import contextlib
import os
import time
from collections.abc import Iterator

from gpuquota.clients.api.channel import Channel, is_too_new
from gpuquota.clients.api.rendezvous import BrokerLost, Rendezvous, Silence
from gpuquota.quota import messages
from gpuquota.quota.errors import BrokerUnavailable, DeviceFull, Error
from gpuquota.quota.folder import SYSTEM_FOLDER

_TIMEOUT_SECONDS = 5.0
_ROOM_SECONDS = 5.0  # the kubelet shows no reason until its call has failed


class Broker:
    def __init__(self) -> None:
        # Never a user's own folder, which is the usual choice until the system's broker has started.
        self._rendezvous = Rendezvous(os.environ.get("GPUQUOTA_DIR") or SYSTEM_FOLDER)
        self.folder = self._rendezvous.path

    def gpus(self) -> list[messages.GpuStatus]:
        with self._channel(messages.GetStatus) as channel:
            return channel.call(messages.GetStatus(), messages.StatusReply, _TIMEOUT_SECONDS).status.gpus

    def claims(self) -> dict[str, messages.ClaimStatus]:
        with self._channel(messages.GetClaims) as channel:
            reply = channel.call(messages.GetClaims(), messages.Claims, _TIMEOUT_SECONDS)
        return {claim.uid: claim for claim in reply.claims}

    def claim(self, claim: messages.Claim) -> messages.Reserved:
        """Raises DeviceFull if it still waits after a few seconds. It then keeps its place."""
        with self._channel(messages.Claim) as channel:
            request_id = channel.send(claim)
            reply = channel.receive(request_id, _TIMEOUT_SECONDS)
            deadline, reason = time.monotonic() + _ROOM_SECONDS, None
            while not isinstance(reply, messages.Reserved):
                if isinstance(reply, messages.Waiting):
                    reason = reply.message
                try:
                    reply = channel.receive(request_id, max(0.0, deadline - time.monotonic()))
                except Silence as silence:
                    raise (DeviceFull(reason) if reason else silence) from None
            return reply

    def unclaim(self, uid: str) -> None:
        with self._channel(messages.Unclaim) as channel:
            channel.call(messages.Unclaim(uid), messages.Done, _TIMEOUT_SECONDS)

    @contextlib.contextmanager
    def _channel(self, request: type[messages.RequestBody]) -> Iterator[Channel]:
        try:
            with Channel(self._rendezvous, start=False, timeout=_TIMEOUT_SECONDS) as channel:
                yield channel
        except BrokerLost:
            raise BrokerUnavailable(
                f"no broker is running in {self.folder} on this node. See the log of its gpuquota pod's "
                "container broker, or of the node's own: journalctl -u gpuquota"
            ) from None
        except Error as error:
            if is_too_new(request, error):
                raise BrokerUnavailable(
                    f"the broker in {self.folder} is too old for Kubernetes claims. Upgrade and restart it"
                ) from None
            raise
