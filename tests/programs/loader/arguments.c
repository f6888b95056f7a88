/* With -DDRIVER, two of the driver's functions that print their arguments: the one with the longest
 * list, and one that takes floats. Without it, a program that calls each twice. */
#include <stdio.h>

#define SIXTEEN(type) type a, type b, type c, type d, type e, type f, type g, type h, \
                      type i, type j, type k, type l, type m, type n, type o, type p

int cuTensorMapEncodeIm2colWide(SIXTEEN(long));
int cuTexRefSetMipmapLevelClamp(long texture, float low, float high);

#ifdef DRIVER
int cuTensorMapEncodeIm2colWide(SIXTEEN(long)) {
    long all[] = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p};
    for (int index = 0; index < 16; index++) printf("%ld%c", all[index], index < 15 ? ' ' : '\n');
    return 7;
}

int cuTexRefSetMipmapLevelClamp(long texture, float low, float high) {
    printf("%ld %g %g\n", texture, low, high);
    return 8;
}
#else
#pragma weak cuTensorMapEncodeIm2colWide
#pragma weak cuTexRefSetMipmapLevelClamp

int main(void) {
    for (int round = 0; round < 2; round++) {
        int first = cuTensorMapEncodeIm2colWide(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16);
        int second = cuTexRefSetMipmapLevelClamp(17, 0.5f, 0.25f);
        printf("%d %d\n", first, second);
    }
    return 0;
}
#endif
