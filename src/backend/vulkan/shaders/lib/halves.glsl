/* F16 spans only 2^-14 to 2^16, so values are scaled into it by a power of two, which changes no
 * digit. The product is scaled back in F32. */

/* The E8M0 code of the unit in which a largest magnitude with those bits is from 2^8 to 2^9. */
uint unit_for(uint bits)
{
    return max(bits >> 23, 9) - 8;
}
