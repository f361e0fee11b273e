"""A process that follows the Python API's side of the protocol for shared buffers."""

from dataclasses import replace

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from support.model.process import Process


class Sharer(Process):
    """`want` gives the number of its use, or the `Failure`."""

    def __init__(self, world, user="user0", name="server", beside=None):
        super().__init__(world, user, None, "buffers", beside, limit="1GiB", job_limit="1GiB", job_name=name)
        self.variables["job"] = f"tree{self.identity.pid}"

    def connect(self):
        self._call(self._hello())
        return self

    def want(self, name, size=0, attach=False, index=0, **options):
        number, gpu = self.world.new_identity().pid, self.world.uuid(index)
        return self._call(
            self._want(on.WantBuffer(None, None, gpu, number, name, size, bool(size), attach, **options))
        )

    def attach(self, name, **options):
        return self.want(name, attach=True, **options)

    def publish(self, number):
        self.uses[number].published = True
        return self._call(self._send(replace(self.uses[number])))

    def abandon(self, number):
        self.uses[number].abandoned = True
        return self._call(self._send(replace(self.uses[number])))

    def let_go(self, number):
        self.world.changes += 1
        return self._call(self._send(on.LeaveBuffer(None, None, self.uses.pop(number).gpu, number)))

    def _send(self, request):
        answer = yield request
        return answer.failure if isinstance(answer, do.Fail) else True

    def _want(self, request):
        if not self.member and not (yield from self._hello()):
            return False
        answer = yield request
        if isinstance(answer, do.Fail):
            return answer.failure
        facts = request.gpu, request.use, request.name, answer.asked_bytes, answer.id
        self.uses[request.use] = on.HaveBuffer(None, None, *facts, not answer.created, keep=request.keep)
        return request.use

    def _resume(self):
        yield from super()._resume()
        for use in list(self.uses.values()):
            yield replace(use)
