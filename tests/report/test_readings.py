from types import SimpleNamespace

from tailgate.views.wording import mix


def apps(**requests_and_slow):
    total = sum(requests for requests, _ in requests_and_slow.values())
    rows = [
        SimpleNamespace(
            value=name, requests=requests, share=requests / total, slow_share=slow / requests
        )
        for name, (requests, slow) in requests_and_slow.items()
    ]
    return mix({"app": rows})


def test_an_app_does_not_stand_out_against_a_single_request():
    assert apps(loans=(152, 24), cards=(1, 0)).startswith("No app")
    assert apps(loans=(152, 24), cards=(152, 0)) == (
        "App loans has 50% of the requests and 100% of the slow ones."
    )
