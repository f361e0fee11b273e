/* Asks the driver about this process's cards without starting it here. See cards/cards.c. */
#pragma once
#include <stddef.h>

/* Runs gpuquota-cards, with `argument` unless that is NULL. Each line of its output becomes a string in
 * `text`. Returns their length together, which is 0 if it said nothing or too much. */
size_t survey_run(const char *argument, char *text, size_t capacity);
