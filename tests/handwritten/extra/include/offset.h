#pragma once

double offset();
