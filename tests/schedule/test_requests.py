"""A run that one process asks for by hand, and another carries out."""

from support import at

from timeoutmap.schedule import every


def test_a_request_waits_for_a_process_whose_function_takes_the_params(make, job_store, clock, log):
    operator, old = make(job_store), make(job_store).start()
    old.task("t")(lambda: log())
    operator.add("a", every(3600), "t", params={"language": "de"})
    clock.advance(1)
    operator.run_now("a")
    clock.advance(5)
    operator.run_now("a")
    old.close()
    assert operator.history("a") == []

    make(job_store).start().task("t")(log)
    clock.advance(5)
    [run] = operator.history("a")
    assert (log, run.slot, run.manual, run.error) == ([1], at(1), True, None)
    assert operator.get("a").next_run == at(3600)
