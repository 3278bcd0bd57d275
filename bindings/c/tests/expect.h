#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wireup.h>

#define EXPECT(fact) \
    ((fact) ? (void)0 : (fprintf(stderr, "line %d: not %s (%s)\n", __LINE__, #fact, wireup_error_message()), exit(1)))
#define OK(call) EXPECT((call) == WIREUP_OK)
#define FAILS(code, text, call) EXPECT((call) == (code) && strstr(wireup_error_message(), text))
