#pragma once
int base;
