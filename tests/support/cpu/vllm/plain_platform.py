"""A vLLM platform with no compiled kernels, so that the official GPU wheel runs on any CPU."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


class PlainPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    supported_dtypes = (torch.float32, torch.bfloat16)

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 8 << 30

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def update_block_size_for_backend(cls, config):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "plain_worker.PlainWorker"
        config.scheduler_config.async_scheduling = False
        config.cache_config.enable_prefix_caching = False
