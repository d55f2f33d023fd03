from tests.support.stage import Stage


async def test_it_warns_while_ready_workers_serve_one_name_with_different_weights(rig):
    async def warnings():
        return [warning for warning in (await stage.session.fleet()).warnings if "weights" in warning]

    async with Stage(rig.url) as stage:
        await stage.worker("a", weights={"m": "v1"})
        await stage.worker("b", weights={"m": "v1"})
        await stage.worker("does not tell")
        await stage.worker("other model", models=("n",), weights={"n": "v3"})
        assert await warnings() == []
        await stage.worker("c", weights={"m": "v2"})
        [warning] = await warnings()
        assert "v1 on a, v2 on c" in warning and "--weights" in warning
        await stage.session.drain("c")
        assert await warnings() == []
