/* Which lane holds which of a block's sums is the driver's secret, so they are read through here:
 * a block for each subgroup, row by row. */
shared float staged[RQ_VK_MATRIX_SUBGROUPS * BLOCK * BLOCK];

uint staged_at(uint subgroup, uint row, uint col)
{
    return (subgroup * BLOCK + row) * BLOCK + col;
}

#define STAGE(sums) STORE_ROWS(sums, staged, staged_at(gl_SubgroupID, 0, 0), BLOCK, 1)
