import pytest

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # The tensors are tiny, and test workers share the cores.

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param
