/* The header is C, and the library needs nothing else. */
#include <kspy/kspy.h>
#include <stdio.h>

int main(void) {
  const kspy_status status = kspy_mark("from C");
  printf("%d %s\n", (int)status, kspy_last_error());
  return 0;
}
