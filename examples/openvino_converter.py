"""OpenVINO as a converter.

pip install openvino
opcov check 'starter:*' --backend convert:examples/openvino_converter.py
"""

import openvino
import torch

# Left to itself, OpenVINO computes in bfloat16 on a CPU that has it.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


def convert(program: torch.export.ExportedProgram):
    model = openvino.compile_model(openvino.convert_model(program), "CPU", SETTINGS)
    return lambda *tensors: model([each.contiguous().numpy() for each in tensors]).to_tuple()
