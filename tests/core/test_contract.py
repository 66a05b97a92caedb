import pytest

from trtq.bundle.store import Bundle


@pytest.mark.parametrize(("window", "pages"), [(None, 7), (41, 3)])
def test_pages_are_counted_in_the_bundles_own_page_size(fp8_bundle, window, pages):
    contract = Bundle.open(fp8_bundle).manifest.contract.model_copy(update={"page_size": 16})
    assert contract.entries(contract.pools[0].model_copy(update={"window": window}), 100) == pages
