"""What a runner's offers need of the rules."""

from gpuquota.quota import messages as say


def offer(world, limit="4GiB", user="user0"):
    return world.run(limit, user, token="offered", id="7")


def test_keeper_takes_over_an_admitted_offer_which_then_outlives_the_runner(world):
    runner, keeper = offer(world), offer(world)
    assert keeper.final.job.id == "7"
    runner.released = True
    runner.kill()
    world.flush()
    assert (world.only_job().id, world.only_job().state) == ("7", "running")


def test_offer_that_waits_or_has_started_is_not_handed_over(world):
    first = world.run("16GiB")
    runner = offer(world)
    assert offer(world).final.error == "NotPermitted"
    first.kill()
    world.flush()
    command = world.process("4GiB")
    assert world.ask(say.Started("offered", command.identity.pid), runner, command.identity) == say.Done()
    assert offer(world).final.error == "NotPermitted"


def test_withdrawn_offer_leaves_no_history_but_a_job_that_ran_does(world):
    for exit_status, ended in ((None, 0), (0, 1)):
        runner = offer(world)
        runner.released = True
        world.ask(say.Release("offered", exit_status), runner)
        assert world.kinds().count("ended") == ended
