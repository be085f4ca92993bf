// What there is of CUB. Each of its other headers leads here.
#pragma once

#include "collectives.cuh"
#include "device.cuh"
#include "exchange.cuh"
