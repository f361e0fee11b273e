/* Asks the driver about this process's cards without starting it here. See cards/cards.c. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define SURVEY_CARDS "cards=" /* starts the first line, if the driver names them */

/* Runs gpuquota-cards, with `argument` unless that is NULL. Each line of its output becomes a string in
 * `text`. Returns their length together, which is 0 if it said nothing or too much. */
size_t survey_run(const char *argument, char *text, size_t capacity);

/* The UUIDs of the cards that can be opened, with commas between. It does not read the process's environment. */
bool survey_cards(char *const *environment, char *text, size_t capacity);
