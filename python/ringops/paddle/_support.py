"""Which builds of Paddle the backend works with."""

from .._errors import InvalidError, UnavailableError

_RELEASE = "3.3"


def check_support() -> None:
    try:
        import paddle
    except ModuleNotFoundError as cause:
        if cause.name != "paddle":
            raise
        raise UnavailableError(
            f"ringops.paddle needs Paddle: pip install 'paddlepaddle=={_RELEASE}.*'"
        ) from None
    if not paddle.__version__.startswith(f"{_RELEASE}."):
        raise UnavailableError(
            f"ringops.paddle works with Paddle {_RELEASE}, but this is {paddle.__version__}"
        )
    if (
        paddle.is_compiled_with_cuda()
        or paddle.is_compiled_with_xpu()
        or paddle.device.get_all_custom_device_type()
    ):
        raise UnavailableError(
            "ringops.paddle works with Paddle's CPU build, but this one is for an accelerator"
        )
    if paddle.distributed.is_initialized():
        raise InvalidError("import ringops.paddle before init_parallel_env() or fleet.init(), not after")
