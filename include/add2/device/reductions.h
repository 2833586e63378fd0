// Every grid reduction. Their kernels are compiled at run time, and named without their namespace.
#pragma once

#include "add2/device/batch_norm.h"
#include "add2/device/group_norm.h"
#include "add2/device/long_rows.h"
#include "add2/device/norm_gradients.h"
#include "add2/device/row_sums.h"

using namespace add2;
using namespace add2::cuda;
